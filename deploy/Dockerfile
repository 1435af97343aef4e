# From the root of the checkout:
#   docker build -f deploy/Dockerfile -t ttp .                                    # the controller, with no PyTorch
#   docker build -f deploy/Dockerfile -t ttp-torch --build-arg EXTRAS='[torch]' .  # for ranks, and ttp submit
FROM python:3.12-slim
ARG EXTRAS=""
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir "/source${EXTRAS}" \
    && useradd --uid 10001 --user-group --create-home --no-log-init ttp \
    && install --directory --owner ttp --group ttp /var/lib/ttp
USER 10001:10001
WORKDIR /var/lib/ttp
CMD ["ttp-controller"]
