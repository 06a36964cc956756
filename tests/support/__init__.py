"""What tests share: a driver wrapper, the simulated driver's build, and child processes."""
