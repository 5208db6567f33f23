"""Reading tables and images, and turning them into tensors."""
