"""What users put in their scripts."""
