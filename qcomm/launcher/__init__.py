"""What `qcomm run` does inside the processes of a job.

`startup/sitecustomize.py` runs in each of them. Once one has made its default process group, it
calls `job.start`.
"""
