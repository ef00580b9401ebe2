"""Devices, meshes and sharding."""
