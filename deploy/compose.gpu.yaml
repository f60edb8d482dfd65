services:
  headrace:
    image: headrace:gpu
    build: {target: gpu}
    shm_size: 8g  # the ranks of a model on several GPUs talk through it
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
