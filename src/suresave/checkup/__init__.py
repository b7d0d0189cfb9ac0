"""`suresave doctor`: tries this machine's disk, devices and trainers with suresave's own code."""
