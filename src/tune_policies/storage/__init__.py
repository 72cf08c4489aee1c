"""Access to local disks, S3, fsspec and Arrow file systems."""
