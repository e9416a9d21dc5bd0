"""Who used how much, and how busy the fleet was. No conversation text comes near it."""
