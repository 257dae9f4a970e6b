"""The compiled programs, and the state that they keep on the device."""
