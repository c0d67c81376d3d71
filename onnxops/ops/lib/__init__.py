"""What the ops share. Nothing here registers one."""
