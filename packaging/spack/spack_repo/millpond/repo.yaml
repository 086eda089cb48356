repo:
  namespace: millpond
  api: v2.2
