# The image that `cake batch --kubernetes` runs. Build it at the top of cake's repository:
#
#   docker build -f sandbox/batch.Dockerfile -t registry.example/cake:1 .
#
# BASE brings your projects' tools. It needs Python 3.11 or later with venv, bash, git and ssh.
ARG BASE=python:3.13
FROM ${BASE}
USER root

# In a folder of its own, so that cake's libraries never meet a project's.
COPY pyproject.toml README.md /usr/src/cake/
COPY cake /usr/src/cake/cake
COPY hooks /usr/src/cake/hooks
COPY rubric /usr/src/cake/rubric
COPY sandbox /usr/src/cake/sandbox
RUN set -e; \
    for tool in bash git ssh python3; do \
        command -v $tool >/dev/null || { echo "the base image lacks $tool" >&2; exit 1; }; \
    done; \
    python3 -m venv /opt/cake; \
    /opt/cake/bin/pip install --quiet --no-cache-dir /usr/src/cake; \
    ln -s /opt/cake/bin/cake /opt/cake/bin/cake-pod /usr/local/bin/; \
    rm -r /usr/src/cake

# The pods run as this user, and ssh refuses one that has no name.
RUN echo 'cake:x:10001:10001::/work/home:/bin/bash' >>/etc/passwd && echo 'cake:x:10001:' >>/etc/group
USER 10001:10001
