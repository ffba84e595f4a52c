"""What every layer needs: checks on users' values, constants, and copies to the device."""
