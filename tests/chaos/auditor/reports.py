"""The report `spend` by tenant, against the charges in the archives and the tables."""

# An erased budget has no row, and its spend is under no name.
_BY_TENANT = """
    SELECT budget.tenant_id, sum(amount), count(*) FROM every_charge LEFT JOIN holdkeeper.budget USING (tenant_id)
    GROUP BY 1"""


def check_spend(connection, spend, findings):
    """`spend` has the report's rows for all days, from the same snapshot."""
    reported = {row.key: (row.spent, row.charges) for row in spend}
    added_up = {tenant: (spent, charges) for tenant, spent, charges in connection.execute(_BY_TENANT)}
    findings.events["tenant in the spend report"] += len(reported)
    for tenant in reported.keys() | added_up.keys():
        if (told := reported.get(tenant)) != (true := added_up.get(tenant)):
            findings.violate("answers", f"`spend` has {told} for {tenant}, but its charges make {true}")
