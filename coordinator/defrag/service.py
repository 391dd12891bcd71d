"""Carries out a defragmentation."""
