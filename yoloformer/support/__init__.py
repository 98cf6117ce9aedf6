"""What any program needs: storage, errors, the terminal, images and devices."""
