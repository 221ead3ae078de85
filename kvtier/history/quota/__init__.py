"""The room that histories may take: in all, for each tenant, and on the disk."""
