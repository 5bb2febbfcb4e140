"""Stubs generated from warpline.proto."""
