"""What Tune calls. Only `ray_private` touches the parts of Ray that are not public."""
