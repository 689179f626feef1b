"""ms-swift imports a module below this one."""
