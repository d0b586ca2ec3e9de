-- Deletes ended leases of one tenant. KEYS from the sixth on are theirs, and ARGV their IDs.
local meta, all, keys, plain, withOutputs = unpack(KEYS, 1, 5)
for i, id in ipairs(ARGV) do
  local state, key, bytes = unpack(redis.call('HMGET', KEYS[5 + i], 'state', 'key', 'bytes'))
  if state == 'ended' then
    if redis.call('HGET', keys, key) == id then
      redis.call('HDEL', keys, key)
    end
    redis.call('HINCRBY', meta, 'bytes', 0 - bytes)
    redis.call('DEL', KEYS[5 + i])
    redis.call('ZREM', all, id)
    redis.call('ZREM', plain, id)
    redis.call('ZREM', withOutputs, id)
  end
end
return 'ok'
