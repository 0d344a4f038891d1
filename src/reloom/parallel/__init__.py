"""Start-up across hosts, the device mesh and sharding rules."""
