"""What a layer knows of the loss's curvature: moments, their damped inverses, and the Jacobian."""
