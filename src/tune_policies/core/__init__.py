"""Decides what is saved, kept and stopped. It uses no Ray and no threads."""
