"""What every stage uses: errors, limits, argument checks and safe writing."""
