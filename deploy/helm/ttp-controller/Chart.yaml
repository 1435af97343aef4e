apiVersion: v2
name: ttp-controller
description: A ttp controller and its backups, for one training job
type: application
version: 0.1.0
