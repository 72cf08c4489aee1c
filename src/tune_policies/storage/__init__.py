"""Local disks, S3, fsspec and Arrow, behind the one interface `Store`."""
