"""What every floor needs: errors, seeds, weights, the registry, devices and threads."""
