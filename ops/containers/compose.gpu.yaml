# Lets the learner see the GPUs. It is apart so that compose.yaml also starts on a machine without any.
services:
  learner:
    shm_size: 8gb
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}
