"""Which metrics a framework's callback reports, and which weights earned them."""
