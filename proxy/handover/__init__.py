"""The relay process's side of a reload: its link to the keeper, and how old and new relays work as one."""
