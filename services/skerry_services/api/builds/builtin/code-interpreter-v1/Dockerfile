FROM base
COPY requirements.txt /opt/interpreter/
# As in E2B, `user` can install packages where the kernels, which are root's, will find them.
RUN pip install --quiet --no-cache-dir --target /tmp/tools uv \
    && /tmp/tools/bin/uv pip install --system --break-system-packages --no-cache --no-progress \
        --no-deps --requirement /opt/interpreter/requirements.txt \
    && rm -r /tmp/tools && find /usr/local/lib -type d -exec chgrp user {} + -exec chmod g+w {} +
COPY kernels /usr/local/share/jupyter/kernels
COPY *.py /opt/interpreter/
USER user
WORKDIR /home/user
HEALTHCHECK CMD curl --silent --fail http://127.0.0.1:49999/health
CMD ["sudo", "--preserve-env", "--set-home", "python3", "/opt/interpreter/server.py"]
