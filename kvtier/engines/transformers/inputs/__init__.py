"""What a call passes in: its checks, its rows, and their images, video and audio."""
