apiVersion: 1
providers:
  - {name: ttp, type: file, options: {path: /etc/grafana/ttp}}
