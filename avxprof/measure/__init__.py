"""Measurements that make no Profile."""
