"""Other trainers: `accelerate`, `lightning` and `torchtitan`. Each module needs the package that it is named for."""
