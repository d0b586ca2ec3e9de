-- Replaces an ended lease's body, if that is still as it was read, and counts the lease anew.
local lease, meta, plain, kept, unweighed, events = unpack(KEYS)
local id, old, new, retain, bytes, outputBytes, time, event = unpack(ARGV)
local state, body = unpack(redis.call('HMGET', lease, 'state', 'lease'))
if state ~= 'ended' then
  redis.call('ZREM', unweighed, id)
  return 'ok'
elseif body ~= old then
  return 'changed'
end
evenIfFull()
unweigh(lease, id, meta, plain, kept, unweighed)
redis.call('HSET', lease, 'lease', new)
weigh(lease, id, meta, plain, kept, retain, bytes, outputBytes)
audit(events, meta, time, event)
return 'ok'
