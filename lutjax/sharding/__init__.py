"""Support for sharded arrays and multi-process jobs."""
