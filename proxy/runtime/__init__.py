"""What every part stands on: tasks, time, memory, addresses and systemd."""
