"""Events: what they say, how they are posted to a webhook, and how far their delivery has got."""
