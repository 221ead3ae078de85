"""How tenants share the tiers: quotas, fair shares, and bounds on what their leases hold."""
