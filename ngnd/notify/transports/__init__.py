"""What channels and pings send with: HTTP, SMTP or a program. Every call blocks."""
