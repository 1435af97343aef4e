# These four are required.
image: ""      # built from deploy/Dockerfile
worldSize: 0   # the job's number of ranks
claim: ""      # a ReadWriteMany claim that the ranks mount at the same path
secret: ""     # a Secret with the key TTP_SECRET, which the ranks get too

mountPath: /mnt/ttp
runDir: ""     # by default, the release's name under mountPath
backups: 2
user: 10001    # must be able to read and write the ranks' checkpoints
graceSeconds: 600

# Any of docs/controller.md's, such as checkpoint_every: 30m.
settings: {}

resources:
  requests: {cpu: "1", memory: 1Gi}
nodeSelector: {}
tolerations: []
