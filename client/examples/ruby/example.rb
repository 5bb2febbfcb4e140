# Samples and multiplies with stock gRPC stubs. docs/clients.md shows how to generate them.
require 'warpline/v1/warpline_services_pb'

# Ruby has no half type, so this sends f32 and lets the server round.
def tensor(rows)
  Warpline::V1::Tensor.new(
    dtype: :D_TYPE_F32, shape: [rows.size, rows.first.size], data: rows.flatten.pack('e*')
  )
end

stub = Warpline::V1::WarplineService::Stub.new(ARGV.fetch(0), :this_channel_is_insecure)

probs = tensor([[0.1, 0.7, 0.2], [0.6, 0.1, 0.3]])
p stub.sample(Warpline::V1::SampleRequest.new(probs: probs, top_k: [1])).tokens.to_a

request = Warpline::V1::GemmRequest.new(
  a: tensor([[1, 2], [3, 4]]), b: tensor([[1, 0], [0, 1], [1, 1]]), result_dtype: :D_TYPE_F32
)
stub.gemm(request).each do |reply|
  reply.c.data.unpack('e*').each_slice(reply.c.shape[1]) { |row| p row }
end
