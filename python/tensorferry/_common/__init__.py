"""What every part uses: argument checks, credentials and the event thread."""
