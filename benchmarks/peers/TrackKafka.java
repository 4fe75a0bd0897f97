import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.util.Arrays;
import java.util.Map;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.AbstractDeserializationSchema;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.kafka.shaded.org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.JsonParser;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.JsonToken;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.DataStreamUtils;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;

/** The track job through Flink's Kafka connector, exactly once: {@code TrackKafka BROKERS IN_TOPIC OUT_PREFIX STATE}. */
public final class TrackKafka {
  static final int KEY_AT = "{\"entity\":\"".length();

  public static void main(String[] args) throws Exception {
    Configuration config = Configuration.fromMap(Map.of(
        "execution.checkpointing.interval", "1 s",
        "execution.checkpointing.dir", "file://" + args[3],
        "pipeline.object-reuse", "true",
        "restart-strategy.type", "none"));
    for (String key : new String[] {
        "rest.address", "rest.bind-address", "jobmanager.bind-host", "taskmanager.host", "taskmanager.bind-host"}) {
      config.setString(key, "127.0.0.1");
    }
    var env = StreamExecutionEnvironment.createLocalEnvironment(1, config);
    var source = KafkaSource.<Track.Fix>builder().setBootstrapServers(args[0]).setTopics(args[1]).setGroupId(args[2])
        .setStartingOffsets(OffsetsInitializer.earliest()).setValueOnlyDeserializer(new Fixes())
        .setProperty("max.poll.records", "10000").build();
    var fixes = env.fromSource(source,
        WatermarkStrategy.<Track.Fix>forBoundedOutOfOrderness(Track.LATENESS).withTimestampAssigner((f, t) -> f.time),
        "fixes");
    var points = DataStreamUtils.reinterpretAsKeyedStream(fixes, f -> f.entity, Types.STRING).process(new Track.Follow());
    write(points, args[0], args[2] + ".points");
    write(points.getSideOutput(Track.HANGOUTS), args[0], args[2] + ".hangouts");
    env.execute("track");
  }

  static void write(DataStream<byte[]> chunks, String brokers, String topic) {
    chunks.flatMap((byte[] rows, Collector<byte[]> out) -> {
          for (int start = 0, at = 0; at < rows.length; at++) {
            if (rows[at] == '\n') out.collect(Arrays.copyOfRange(rows, start, (start = at + 1) - 1));
          }
        }, PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO)
        .sinkTo(KafkaSink.<byte[]>builder().setBootstrapServers(brokers)
            .setRecordSerializer((row, context, time) -> new ProducerRecord<>(topic, key(row), row))
            .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE).setTransactionalIdPrefix(topic)
            .setProperty("transaction.timeout.ms", "60000").setProperty("batch.size", "524288")
            .setProperty("linger.ms", "100").build());
  }

  static byte[] key(byte[] row) {
    int end = KEY_AT;
    while (row[end] != '"') end++;
    return Arrays.copyOfRange(row, KEY_AT, end);
  }

  /** One fix, or an upload whose entity comes before its events. */
  static final class Fixes extends AbstractDeserializationSchema<Track.Fix> {
    @Override
    public Track.Fix deserialize(byte[] message) {
      throw new UnsupportedOperationException(new String(message, UTF_8));
    }

    @Override
    public void deserialize(byte[] message, Collector<Track.Fix> out) throws IOException {
      try (JsonParser json = Track.FixReader.JSON.createParser(message)) {
        String entity = null;
        Track.Fix fix = null;
        for (JsonToken token; (token = json.nextToken()) != null; ) {
          if (token == JsonToken.START_OBJECT) {
            fix = new Track.Fix();
          } else if (token == JsonToken.END_OBJECT && fix != null) {
            fix.entity = entity;
            out.collect(fix);
            fix = null;
          } else if (token.isScalarValue()) {
            switch (json.currentName()) {
              case "entity" -> entity = json.getText();
              case "time" -> fix.time = json.getLongValue();
              case "lat" -> fix.lat = json.getDoubleValue();
              case "lon" -> fix.lon = json.getDoubleValue();
              case "speed" -> fix.speed = json.getDoubleValue();
              default -> {}
            }
          }
        }
      }
    }
  }
}
