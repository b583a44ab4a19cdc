"""What a message is, and how it is cut into fused pieces. Nothing here knows of the switch."""
