"""A cluster that Kafka coordinates.

    input topics, HTTP -> any node -> the journal topic -> the lane's owner -> output topics

Entities hash to *lanes*, which are the journal topic's partitions. Each lane is an engine with one shard, and
a function of its partition alone. A consumer group deals the lanes out, and transactions fence their owners.
"""
