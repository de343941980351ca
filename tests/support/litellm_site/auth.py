"""Without a database of its own, LiteLLM has no keys. These are "USER/TEAM", and either may be empty."""

from litellm.proxy._types import ProxyException, UserAPIKeyAuth


async def authenticate(request, api_key):
    if "/" not in api_key:
        raise ProxyException("No such key.", "auth_error", None, 401)
    user, team = api_key.split("/")
    return UserAPIKeyAuth(api_key=api_key, user_id=user or None, team_id=team or None)
