"""What every op is built from: registration, argument checks, autograd and allocation."""
