"""FastEMSA under FSDP2: each parameter has an owner, the one rank that keeps its state and takes its step."""
