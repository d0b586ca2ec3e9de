-- Deletes ended leases of one tenant. KEYS from the seventh on are theirs, and ARGV their IDs.
local meta, all, keys, plain, kept, unweighed = unpack(KEYS, 1, 6)
evenIfFull()
for i, id in ipairs(ARGV) do
  local lease = KEYS[6 + i]
  local state, key = unpack(redis.call('HMGET', lease, 'state', 'key'))
  local retain = redis.call('ZSCORE', plain, id) or redis.call('ZSCORE', kept, id)
  if retain and tonumber(retain) > tonumber(redis.call('HGET', meta, 'pruned') or 0) then
    redis.call('HSET', meta, 'pruned', retain)
  end
  unweigh(lease, id, meta, plain, kept, unweighed)
  if state == 'ended' then
    if redis.call('HGET', keys, key) == id then
      redis.call('HDEL', keys, key)
    end
    redis.call('DEL', lease)
    redis.call('ZREM', all, id)
  end
end
return 'ok'
