"""Pure tensor functions that maximise a Hamiltonian."""
