"""The sweep: states, costates, Hamiltonians and layer moments. `hamiltonian` fixes the conventions."""
