import ai.tropc.TwoWayModel;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.LongBuffer;
import java.util.Arrays;
import java.util.stream.IntStream;

/** What the Java class promises. The model gives x + 1, and whether each picked column of x is positive. */
public final class JavaContracts {
  private static final int WIDTH = 3;
  private static final long[] PICKS = {2, -3};

  private static void require(boolean holds) {
    if (!holds) throw new AssertionError();
  }

  private static <T extends Throwable> T refused(Class<T> kind, String words, Runnable call) {
    try {
      call.run();
    } catch (Throwable thrown) {
      if (kind.isInstance(thrown) && thrown.getMessage().contains(words)) return kind.cast(thrown);
      throw new AssertionError(words, thrown);
    }
    throw new AssertionError("accepted: " + words);
  }

  private static void invalid(String words, Runnable call) {
    refused(IllegalArgumentException.class, words, call);
  }

  private static float[] samples(int batch) {
    float[] x = new float[batch * WIDTH];
    for (int i = 0; i < x.length; i++) x[i] = i % 7 - 3 + batch % 2;
    return x;
  }

  private static void check(float[] x, float[] sums, byte[] signs) {
    require(sums.length == x.length && signs.length == x.length / WIDTH * 2);
    for (int i = 0; i < x.length; i++) require(sums[i] == x[i] + 1);
    for (int i = 0; i < signs.length; i++) require(signs[i] == (x[i / 2 * WIDTH + 2 - i % 2 * 2] > 0 ? 1 : 0));
  }

  private static void runsArrays(TwoWayModel model, int batch) {
    TwoWayModel.Outputs outputs = model.run(samples(batch), PICKS);
    check(samples(batch), outputs.output0, outputs.component2());
  }

  private static void runsBuffers(TwoWayModel model) {
    float[] x = samples(2);
    // Direct, past its start, and not aligned for a float.
    ByteBuffer input = ByteBuffer.allocateDirect(1 + 4 * x.length).order(ByteOrder.nativeOrder());
    input.position(1);
    input.asFloatBuffer().put(x);
    FloatBuffer sums = TwoWayModel.OUTPUTS.get(0).allocate(3).asFloatBuffer();
    sums.position(WIDTH);
    byte[] signs = new byte[5];
    model.run(input.asReadOnlyBuffer().order(input.order()), LongBuffer.wrap(PICKS), sums, ByteBuffer.wrap(signs, 1, 4));
    require(sums.position() == WIDTH && sums.get(WIDTH - 1) == 0 && signs[0] == 0);
    float[] got = new float[x.length];
    sums.get(got);
    check(x, got, Arrays.copyOfRange(signs, 1, 5));

    // An array may be both input and output, since arrays are copied.
    signs = new byte[4];
    model.run(got = x.clone(), PICKS, got, signs);
    check(x, got, signs);
  }

  private static void refusesMistakes(TwoWayModel model) {
    invalid("needs 3 elements", () -> model.run(new float[4], PICKS));
    invalid("needs 3 elements", () -> model.run(new float[0], PICKS));
    invalid("needs 2 elements", () -> model.run(samples(1), new long[3]));
    invalid("at a batch of 2", () -> model.run(samples(2), PICKS, new float[3], new byte[4]));
    invalid("2 inputs and 2 outputs", () -> model.run(new Buffer[1], new Buffer[2]));
    invalid("threads", () -> new TwoWayModel(0));

    Buffer x = TwoWayModel.INPUTS.get(0).allocate(1);
    Buffer picks = LongBuffer.wrap(PICKS);
    FloatBuffer sums = FloatBuffer.allocate(WIDTH);
    Buffer signs = ByteBuffer.allocate(2);
    invalid("byte order", () -> model.run(ByteBuffer.allocateDirect(12), picks, sums, signs));
    invalid("byte order", () -> model.run(ByteBuffer.allocateDirect(12).asFloatBuffer(), picks, sums, signs));
    invalid("needs a FloatBuffer", () -> model.run(LongBuffer.allocate(WIDTH), picks, sums, signs));
    invalid("not null", () -> model.run(x, null, sums, signs));
    invalid("read-only", () -> model.run(x, picks, sums.asReadOnlyBuffer(), signs));
    invalid("shares memory", () -> model.run(x, picks, x, signs));
    require(refused(TwoWayModel.StatusException.class, "index", () -> model.run(samples(1), new long[] {0, 3}))
        .getStatus() == 4);
  }

  public static void main(String[] arguments) {
    for (int threads : new int[] {1, 3, 1000}) {
      TwoWayModel model = new TwoWayModel(threads);
      for (int batch : new int[] {1, 200_000, 5}) runsArrays(model, batch);
      IntStream.range(1, 50).parallel().forEach(batch -> runsArrays(model, batch));
      runsBuffers(model);
      refusesMistakes(model);
      runsArrays(model, 2);
      model.close();
      model.close();
      refused(IllegalStateException.class, "closed", () -> runsArrays(model, 1));
    }
    System.out.println(Arrays.toString(TwoWayModel.INPUTS.get(0).getName().codePoints().toArray()));
  }
}
